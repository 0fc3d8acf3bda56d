"""Drawing: the frames of guard top, and the page of guard report."""
