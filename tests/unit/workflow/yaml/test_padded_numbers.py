"""A zero-padded value counts as the decimal number that it looks like, or is refused. Real bash is the judge."""

import os
import subprocess

import pytest

from launch_methods.shell import argument, export
from tests.support.yaml_reading import assert_refused, tasks


def study(fields, values=("010",)):
    fields = {"command": fields} if isinstance(fields, str) else fields
    return {"tasks": [{"sweep": {"n": list(values)}, **fields}]}


def printed(task):
    recipe, program = task.recipe, task.recipe.programs[0]
    command = " ".join([program.executable, *map(argument, program.arguments)])
    script = "\n".join([*(export(*pair) for pair in recipe.environment), *recipe.pre_exec, command])
    done = subprocess.run(
        ["bash", "-c", script], capture_output=True, text=True, env={"PATH": os.defpath}, check=True
    )
    assert done.stderr == "", script
    return done.stdout.strip()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("echo $((1000 + {{n}})) run-{{n}}", "1010 run-010"),
        ('echo "$[{{n}}*2]" $(("{{n}}")) $((-{{n}})) $(({{n}}0)) $((${unset:-{{n}}}))', "20 10 -10 100 10"),
        ("echo $((1{{n}})) $((10#{{n}})) $((0x{{n}})) $((2#{{n}}))", "1010 10 16 2"),
        ("x_010=3 f=7010; echo $((x_{{n}})) $((${f%{{n}}})) $(($(printf %s {{n}} | wc -c)))", "3 7 3"),
        ("for ((i = 0; i < {{n}}; i++)); do :; done; ((j = {{n}})); echo $i $j", "10 10"),
        ("[[ {{n}} -eq 10 && 10 -eq '{{n}}' && {{n}} == 010 ]] && [ {{n}} -eq 10 ] && echo yes", "yes"),
        ("s=0123456789abc; echo ${s:{{n}}:1} ${s:0:{{n}}}", "a 0123456789"),
        (
            'let a={{n}}+1 "b = {{n}}"; declare -i c={{n}}; i={{n}}; echo $a $b $c $i $((c))',
            "11 10 10 010 10",
        ),
        ("printf '%s %04d %% %x,' {{n}} {{n}} \"{{n}}\" {{n}} {{n}} {{n}}", "010 0010 % a,010 0010 % a,"),
        ("printf -v x %d {{n}}; echo $x", "10"),
        ("cat <<END\n$(({{n}})) {{n}}\nEND", "10 010"),
        ("echo '$(({{n}}))' {008..{{n}}}", "$((010)) 008 009 010"),
        ("declare -A a=([010]=key); echo ${a[{{n}}]}", "key"),
        ("a=({0..20}); echo ${a[10#{{n}}]} ${a[$((10#{{n}}))]}", "10 10"),
        ("n={{n}}; echo $((10#$n)) $((10#${n})) ${#n} $((${#n})) $n", "10 10 3 3 010"),
        ("n={{n}}; n=$((10#$n)); echo $((n + 1))", "11"),
        ("n=1{{n}} m=$(({{n}})); echo $((n + m))", "1020"),
        ("bash -c 'echo $((10#{{n}})) {{n}}'", "10 010"),
        ({"environment": {"N": "{{n}}"}, "command": "echo $N $((10#$N))"}, "010 10"),
        ({"pre_exec": ["x=$(({{n}} + 1))"], "command": "echo $x", "arguments": ["{{n}}"]}, "11 010"),
    ],
)
def test_it_is_decimal_where_bash_counts_and_keeps_its_zeros_elsewhere(fields, expected):
    assert printed(tasks(study(fields))[0]) == expected


def test_signs_and_zero():
    made = tasks(study("echo $((100 + {{n}})) {{n}}", ["-010", "+09", "000", "0"]))
    assert [printed(task) for task in made] == ["90 -010", "109 +09", "100 000", "100 0"]


@pytest.mark.parametrize(
    ("fields", "spelling"),
    [
        ("a=({0..20}); echo ${a[{{n}}]}", "{{n}}"),
        ("a[{{n}}]=x; echo ${!a[@]}", "{{n}}"),
        ("bash -c 'echo $(({{n}}))'", "{{n}}"),
        ('eval "echo \\$(({{n}}))"', "{{n}}"),
        ("bash <<'END'\necho $(({{n}}))\nEND", "{{n}}"),
        ({"command": "bash", "arguments": ["-c", "echo $(({{n}}))"]}, "{{n}}"),
        ({"command": "printf", "arguments": ["%d", "{{n}}"]}, "{{n}}"),
        ("n={{n}}; echo $((n))", "$n"),
        ('export n="{{n}}"; m=$n; printf %d "${m}"', "$n"),
        ("for i in 1 {{n}}; do :; done; echo $((i))", "$i"),
        ("for i in {001..{{n}}}; do :; done; echo $(($i))", "$i"),
        ("a=(1 {{n}}); echo $((a[1]))", "$a"),
        ("declare -i n; n={{n}}; echo $n", "$n"),
        ("read -r n <<<{{n}}; echo $((n))", "$n"),
        ("count() { echo $(($2)); }; count x {{n}}", "$2"),
        ("bash -c 'echo $(($1))' bash {{n}}", "$1"),
        ({"pre_exec": ["n={{n}}"], "command": "s=0123456789; echo ${s:n:1}"}, "$n"),
        ({"environment": {"N": "{{n}}"}, "command": "[[ $N -eq 7 ]] && echo 7"}, "$N"),
    ],
)
def test_it_is_refused_where_its_zeros_have_to_stay(fields, spelling):
    assert_refused(study(fields), "run.yaml:", "{{n}} is 010", "octal", f"$((10#{spelling}))")
    assert printed(tasks(study(fields, ["007"]))[0]) == "7"


def test_the_fields_of_a_rank_group_are_checked_too():
    group = {"ranks": 1, "command": "echo $((N))", "environment": {"N": "{{n}}"}}
    assert_refused(study({"rank_groups": [group]}), "rank_groups[0].environment.N", "octal")
