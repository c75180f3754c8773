"""From the data's config to splits and feeds."""
