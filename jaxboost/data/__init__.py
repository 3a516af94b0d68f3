"""From the user's arrays and frames to checked, binned rows."""
