"""What an operator's commands do: status, check, control and send."""
