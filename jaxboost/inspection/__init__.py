"""Looking inside a fitted model: influence, partial dependence, SHAP values, and its trees in words."""
