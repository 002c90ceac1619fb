import subprocess
import sys


def test_the_analysis_and_the_supervisor_import_without_torch():
    program = "import sys; sys.modules['torch'] = None; import graphtrace.supervisor.supervisor"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
