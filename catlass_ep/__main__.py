import sys

from catlass_ep._cli.main import main

sys.exit(main())
