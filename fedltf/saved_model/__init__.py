"""What can be done with a trained model: predict, evaluate, audit and export."""
