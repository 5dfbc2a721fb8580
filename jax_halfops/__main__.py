"""Says which implementation is live, then checks each op and times it beside stock JAX."""

import argparse
import sys

from jax_halfops import _self_check


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jax_halfops", description=__doc__)
    parser.parse_args(argv)
    return _self_check.run()


if __name__ == "__main__":
    sys.exit(main())
