"""What runs a plan: the generated executor, its threads and its memory."""
