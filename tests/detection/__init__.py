"""The detection record: `make test_faults`. Plain pytest runs only its quick part."""
