"""Published claims, judged on the other experiments' rows. Nothing here measures."""
