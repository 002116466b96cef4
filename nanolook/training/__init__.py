"""What train.py calls: data, optimizer steps, processes, and the folder of a run."""
