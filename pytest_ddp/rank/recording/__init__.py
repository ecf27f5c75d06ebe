"""Recording a rank's communication for the controller to diagnose."""
