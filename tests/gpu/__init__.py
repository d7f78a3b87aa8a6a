"""``python -m tests.gpu``. The tests in files not named ``test_*`` are too slow for the suite, and run only there."""
