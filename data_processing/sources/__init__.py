"""Where images and labels come from: annotations, lists to predict, and downloads."""
