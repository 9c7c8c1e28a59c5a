"""`python -m tokattn.run +experiment=NAME`"""

import sys

from tokattn.runner.command_line import main

if __name__ == "__main__":
    sys.exit(main())
