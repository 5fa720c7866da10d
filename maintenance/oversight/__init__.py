"""What operators see and do, whatever the surface: status, its history, and their actions."""
