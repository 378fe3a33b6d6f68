"""What train.py adds to the trainer: recipes, validation and mining."""
