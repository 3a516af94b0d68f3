"""The fitted model that users see: prediction, inspection, export and saving under one name."""
