import sys

from serveops.cli import main

sys.exit(main())
