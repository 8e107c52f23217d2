"""A client for the tests: runs each line of its input, and answers with a line."""

import ast
import os
import sys
import textwrap
import traceback


def main():
    import weighthost

    names = {"weighthost": weighthost, "os": os, "sys": sys}
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        tree = ast.parse(textwrap.dedent(ast.literal_eval(line)))
        is_expression = isinstance(tree.body[-1], ast.Expr)
        last = tree.body.pop().value if is_expression else ast.Constant(None)
        try:
            exec(compile(tree, "<test>", "exec"), names)
            expression = ast.fix_missing_locations(ast.Expression(last))
            answer = False, eval(compile(expression, "<test>", "eval"), names)
        except Exception:
            answer = True, traceback.format_exc()
        print(repr(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
