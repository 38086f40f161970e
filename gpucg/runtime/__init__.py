"""What a fit runs within: its ranks, its limits, its replay log and its progress display."""
