"""Times Fourge beside its peers: `suites` says what, `timing` how, and `report` shows it."""
