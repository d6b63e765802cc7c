import sys

from torchtd.cli import main

sys.exit(main())
