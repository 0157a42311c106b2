"""Loading a trained model from a run, and predicting new samples."""
