"""``python -m statebus``."""

from statebus.cli import main

if __name__ == "__main__":
    main()
