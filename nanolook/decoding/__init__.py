"""The decode loop, and what it draws, stops on and runs with."""
