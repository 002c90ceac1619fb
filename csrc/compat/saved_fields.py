"""Usage: saved_fields.py FUNCTIONS_H OUTPUT. Tables the saved fields of torch's built-in nodes."""

import re
import sys
from pathlib import Path

NODE = re.compile(r"^struct TORCH_API (\w+) : public.*?^};", re.MULTILINE | re.DOTALL)
FIELD = re.compile(r"^  (std::vector<)?SavedVariable>? (\w+)_;", re.MULTILINE)
TEMPLATE = """#include "compat/saved_fields.h"
#include <torch/csrc/autograd/generated/Functions.h>
using namespace torch::autograd::generated;
namespace graphtrace::torch_compat {{
static const SavedField kFields[] = {{
{rows}
}};
std::span<const SavedField> saved_fields() {{ return kFields; }}
}}
"""

header, output = map(Path, sys.argv[1:])
rows = [
    f'{{"{node[1]}", "{name}", offsetof({node[1]}, {name}_), {int(bool(vector))}}},'
    for node in NODE.finditer(header.read_text(encoding="utf-8"))
    for vector, name in FIELD.findall(node[0])
]
if not rows:
    sys.exit(f"{header} declares no saved fields in a form that graphtrace knows")
output.write_text(TEMPLATE.format(rows="\n".join(rows)), encoding="utf-8")
