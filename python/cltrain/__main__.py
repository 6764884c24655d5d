import sys

from cltrain.cli import main

sys.exit(main())
