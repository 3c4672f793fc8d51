"""A program that runs hiprtc: `compiler.py RUNTIME HIPRTC OPTION... < source > code`.

It is a process of its own because hiprtc crashes on a GPU that it does not know, and so that no
second LLVM comes into the user's. It imports nothing but the standard library, and opens no GPU.
"""

import ctypes
import sys


def main(runtime: str, library: str, *options: str) -> None:
    ctypes.CDLL(runtime)  # for the LLVM that it brings, which a wheel keeps under another name
    hiprtc, program = ctypes.CDLL(library), ctypes.c_void_p()

    def output(what: str) -> bytes:
        getattr(hiprtc, f"hiprtcGet{what}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        room = ctypes.create_string_buffer(size.value + 1)
        getattr(hiprtc, f"hiprtcGet{what}")(program, room)
        return room.raw[: size.value]

    source = sys.stdin.buffer.read()
    if error := hiprtc.hiprtcCreateProgram(ctypes.byref(program), source, b"x.cu", 0, None, None):
        sys.exit(f"error {error}")
    arguments = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    if error := hiprtc.hiprtcCompileProgram(program, len(options), arguments):
        sys.exit(f"error {error}: " + output("ProgramLog").rstrip(b"\0").decode(errors="replace"))
    sys.stdout.buffer.write(output("Code"))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(str(error))
