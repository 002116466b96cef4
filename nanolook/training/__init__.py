"""What train.py calls: the data, the parts of a step, the processes, and saving and resuming."""
