"""The engines that race, each with one choice of file and settings, and each in a process of its own."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import prepare
import runtimes
from runtimes import Answerer, Job, Result, Setup


@dataclass(frozen=True)
class Contender:
    runtime: str  # a key of runtimes.RUNTIMES
    variant: str
    prepare_files: Callable[[str, Path], Path]  # from the model and the work folder
    guesses: bool = False
    draft: str | None = None

    @property
    def name(self) -> str:
        return f"{self.runtime} {self.variant}".strip()

    def set_up(self, model: str, work: Path, threads: int, isa: str) -> Setup:
        """Makes any files that are not there yet."""
        path = self.prepare_files(model, work)
        draft = str(prepare.default_export(self.draft, work)) if self.draft else None
        bindings = str(prepare.llama_cpp(work)) if self.runtime == "llama.cpp" else ""
        return Setup(self.runtime, str(path), threads, isa, self.guesses, draft, bindings)


def llama_cpp(quant: str) -> Contender:
    return Contender("llama.cpp", quant, partial(prepare.gguf, quant=quant))


OURS_PLAIN = Contender("catlass_ep", "without guessing", prepare.default_export)
OURS = Contender("catlass_ep", "", prepare.default_export, guesses=True)
OURS_LEARNED = replace(OURS, variant="after learn", prepare_files=prepare.learned_export)
OURS_DRAFTED = replace(OURS, variant="with a draft", draft=prepare.SMOLLM_SMALL)
OURS_W8A8 = Contender("catlass_ep", "w8a8", partial(prepare.our_export, quant="w8a8"))
GENAI_ON_OURS = Contender("genai on catlass_ep", "", prepare.genai_export)

GENAI = Contender("genai", "", prepare.genai_export)
OPENVINO = Contender("OpenVINO", "", prepare.openvino_export)
OPENVINO_LOOK_UP = replace(OPENVINO, variant="with look-up", guesses=True)
LLAMA_Q4_0 = llama_cpp("Q4_0")
LLAMA_LOOK_UP = replace(LLAMA_Q4_0, variant="Q4_0 with look-up", guesses=True)
LLAMA_IQ4_XS = llama_cpp("IQ4_XS")
LLAMA_Q8_0 = llama_cpp("Q8_0")
# The experts stay in MXFP4, and all else is in Q8_0, as in gpt-oss's published GGUF file.
LLAMA_MXFP4 = llama_cpp("MXFP4_MOE")


@contextlib.contextmanager
def started(setup: Setup, work: Path) -> Iterator[Answerer]:
    """An answer returns only when all of the engine's threads are idle again."""
    python = prepare.openvino_python(work) if setup.runtime == "OpenVINO" else sys.executable
    command = [str(python), runtimes.__file__, json.dumps(asdict(setup))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def answer(job: Job) -> Result:
            assert process.stdin is not None and process.stdout is not None
            print(json.dumps(asdict(job)), file=process.stdin, flush=True)
            line = process.stdout.readline()
            if not line:
                raise RuntimeError(f"{setup.runtime} ended with status {process.wait()} on {setup.path}")
            return Result(**json.loads(line))

        yield answer
