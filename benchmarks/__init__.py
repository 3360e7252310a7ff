"""Speed measurements. Run them with nothing else on the machine: `make bench`."""
