"""`--trace`: a web page that steps through a generation."""
