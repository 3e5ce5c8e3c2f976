import subprocess
from pathlib import Path

import pytest

from harness.errors import InputError
from harness.spec.importing.shell import expansion
from harness.spec.importing.shell.evaluation import Argument, ShellCommand, list_commands
from harness.spec.importing.shell.unknown import find_unknown_reason

# `show` prints its arguments, each followed by a NUL, and then the variable E.
SHOW = """show() { printf '%s\\0' "$@"; printenv E || echo; }\n"""
SCRIPTS = [
    "show a \\\n  b,\\\nc # d\n\nshow e#f; show g \\\n\nshow `# h` i",
    r"""N=3; show '{"a": $N}' "{\"a\": $N}" "it's" a\ b "" "a\b" $ "$'" x"y"'z'""",
    'A=x B=y; show $A-$B.json $A/$B-c ${A}_1 "$A $B"; C="1  2"; show $C "$C" a${C}b',
    'show ${T:-8} ${1:-"a b"} ${T:-a b} "${T:+x}" ${T+y}; : ${T:=2}; show $T ${T:+--t $T} "$@"',
    "export E=1; show; E=2 show; show; (export E=3; show); show; E=4; show; unset E; show",
    "E=1; show; set -a; E=2; show; set +a; E+=3; show",
    'A=(--x "a b" # it\'s\n c); A+=(d); show "${A[@]}" ${#A[@]} ${A[1]} "${A[*]}" ${!A[@]}',
    'A=(); show "${A[@]}"; A=(1 2); B=(x y); for i in "${!A[@]}"; do show ${A[$i]} ${B[i]}; done',
    "for c in 1 8; do for n in {1..3} {a,b}\ndo show $((c * 10 + $c)) $n; done; done",
    "P=org/m:1:2; show ${P%%:*} ${P%:*} ${P#*:} ${P##*:} ${P//\\//_} ${P/:/-} ${#P}",
    'f() { local a=$1; shift; show $a "$@" $#; return; show no; }; a=0; f 1 2 "3 4"; show $a',
    'function f {\n show "$1"\n}\nC="f \'a b\'"; eval "$C"; set -- x y; show $2; exit; show no',
    "show a 2>&1 b < /dev/null | cat && true; { show c; } 2> /dev/null; show d &\nwait",
    "cat > /dev/null <<'EOF'\nshow it's\nEOF\ncase a in\n a|b) X=1 ;;\n *) ;;\nesac\nshow c",
    "if [[ a == b && ( -z c ) ]]; then X=1; elif false; then :; else :; fi; cd . && A=1; show $A",
]


def list_shown_commands(script):
    commands = list_commands(script, ShellCommand([Argument("", "s.sh:1")], {}, Path()))
    return [
        ([text for text, _ in command.arguments[1:]], command.env.get("E", ""))
        for command in commands
        if command.arguments[0].text == "show"
    ]


@pytest.mark.parametrize("script", SCRIPTS, ids=range(len(SCRIPTS)))
def test_commands_equal_those_that_bash_runs(script):
    output = subprocess.check_output(["/bin/bash", "-c", SHOW + script], text=True, env={})
    expected = [line.split("\0") for line in output.splitlines()]
    for text in (script, script.replace("\n", "\r\n")):
        assert [[*(arguments or [""]), e] for arguments, e in list_shown_commands(text)] == expected


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("show $X", "$X is not set (s.sh:1)"),
        ("\nX=$(nproc)\nshow $((X * 2))", "command substitution (s.sh:2)"),
        ("X=`nproc`; show ${X:-1}", "command substitution"),
        ("X=1\nif true; then\n X=2\nfi\nshow $X", "assigned conditionally (s.sh:3)"),
        ('[ -z "$X" ] && X=1; show ${X:-2}', "assigned conditionally"),
        ("case $Y in a) X=1;; esac; show $X", "assigned conditionally"),
        ("X=1; while true; do show $X; X=$((X + 1)); done", "assigned conditionally"),
        ("for X in $(seq 3); do show $X; done", "command substitution"),
        ("for ((X = 0; X < 3; X++)); do show $X; done", "$X is"),
        ("X=0; for i in 1 2; do test $i && continue; X=$i; done; show $X", "conditionally"),
        ("X=1; read X; show $X", "set by `read`"),
        ("X=1; ((X++)); show $X", "arithmetic command"),
        ("X=ab; show ${X:0:1}", "not supported"),
        ("IFS=,; X=1,2; show $X", "IFS"),
    ],
)
def test_a_value_that_needs_execution_is_unknown(script, reason):
    ((arguments, _),) = list_shown_commands(script)
    assert reason in find_unknown_reason(arguments[0])


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("\nshow 'a", "s.sh:2: a quote or a bracket is not closed"),
        ("for a in 1; do\nshow", "s.sh:2: unexpected end of file"),
        ("f() { f; }; f", "nested too deeply"),
        ("A=ab; for i in {1..99}; do A=$A$A; done", "expands to more than"),
        ("show {1..999999}{1..999999}", "expands to more than"),
    ],
)
def test_an_invalid_script_is_rejected(script, message, monkeypatch):
    monkeypatch.setattr(expansion, "MAX_EXPANDED_CHARACTERS", 200_000)
    with pytest.raises(InputError, match=message):
        list_shown_commands(script)
