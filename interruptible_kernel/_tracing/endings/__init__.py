"""Changes where the open loops end: at once by Finish, or at a length that was set during a pause."""
