"""What users type: each option, declared once, and the checks of its value."""
