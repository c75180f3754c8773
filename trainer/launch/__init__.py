"""Starting the processes of a job or a sweep."""
