"""The entry point of the command line, which reports any failure as one line on stderr."""

import io
import re
import sys
from typing import NoReturn

import click

from chunkpca.cli.commands import chunkpca

_INTERRUPTED_EXIT_CODE = 130
# Python syntax in the library's messages: `name` or name=, source(X, ...), and name=[...].
_OPTION = re.compile(r"`(?P<quoted>\w+)`|(?<![\w/=-])(?P<keyword>\w+)=(?P<boolean>True|False)?")
_CALL = re.compile(r"\b(?:source|target)\(\w+, ([^()]*)\)")
_LIST = re.compile(r"(?<=\w=)\[([^]]*)\]")


def main() -> None:
    """Run the command in `sys.argv`."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # The console's code page may not include every character of a feature name.
            stream.reconfigure(errors="backslashreplace")
    try:
        chunkpca.main(prog_name="chunkpca", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(_redact_credentials(error.format_message()), error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        _fail("Interrupted.", _INTERRUPTED_EXIT_CODE)
    except Exception as error:
        _fail(_translate_options(_redact_credentials(str(error))) or type(error).__name__, 1)


def _fail(message: str, exit_code: int) -> NoReturn:
    click.echo(f"error: {' '.join(message.splitlines())}", err=True)
    sys.exit(exit_code)


def _redact_credentials(message: str) -> str:
    from chunkpca._storage.location import redact_urls, strip_credentials

    # Quoted arguments are replaced first, because a password may contain spaces or quotes.
    for argument in sys.argv[1:]:
        value = re.sub(r"^--[\w-]+=", "", argument)
        is_json = value.lstrip().startswith('{"')
        if is_json or "://" in value:
            redacted = "{...}" if is_json else strip_credentials(value)
            message = message.replace(value, redacted).replace(repr(value)[1:-1], redacted)
    return redact_urls(message)


def _translate_options(message: str) -> str:
    """Rewrite the Python options in `message` as flags, so that its advice can be followed."""
    parameters = [param for command in chunkpca.commands.values() for param in command.params]
    options = {param.name: param for param in parameters if isinstance(param, click.Option)}

    def format_flag(match: re.Match[str]) -> str:
        option = options.get(match["quoted"] or match["keyword"])
        if option is None:
            return match[0]
        flag = max(option.opts, key=len)
        if match["boolean"] == "False":
            return option.secondary_opts[0] if option.secondary_opts else f"no {flag}"
        return flag if match["quoted"] or match["boolean"] else f"{flag} "

    message = _CALL.sub(r"\1", message)
    message = _LIST.sub(lambda match: match[1].replace(", ", ","), message)
    return _OPTION.sub(format_flag, message)
