"""Model size, memory prediction and machine shapes."""
