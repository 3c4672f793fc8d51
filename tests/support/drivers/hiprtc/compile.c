/* A libhiprtc whose code objects are PTX, for the forwarding libamdhip64 to load.
 *
 * FORWARD_HIP_NVRTC names NVIDIA's compiler. Without it the PTX only declares the kernels, which is
 * all that the stand-in libcuda reads. With FORWARD_HIP_COMPILE_ERROR, that is the log of a
 * failure. */
#include <dlfcn.h>
#include <glob.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_OPTION = 5, COMPILATION = 6, MOST_OPTIONS = 16 };

typedef struct {
    char *source, *code, *log;
} Program;

#define NVRTC(name, ...) ((int (*)())dlsym(library, "nvrtc" #name))(__VA_ARGS__)

static int compile_for_nvidia(Program *program, const char *path, int count, const char **options) {
    char pattern[4096];
    glob_t found; /* it opens this one by name, and so would not find it in a wheel's folder */
    snprintf(pattern, sizeof pattern, "%s/libnvrtc-builtins.so.*", dirname(strdup(path)));
    if (!glob(pattern, 0, NULL, &found)) dlopen(found.gl_pathv[0], RTLD_NOW);
    void *library = dlopen(path, RTLD_NOW), *theirs;
    size_t size = 0;
    if (!library) return program->log = strdup(dlerror()), COMPILATION;
    NVRTC(CreateProgram, &theirs, program->source, "kernel.cu", 0, NULL, NULL);
    const int error = NVRTC(CompileProgram, theirs, count, options);
    NVRTC(GetProgramLogSize, theirs, &size);
    NVRTC(GetProgramLog, theirs, program->log = calloc(1, size + 1));
    if (!error)
        NVRTC(GetPTXSize, theirs, &size),
            NVRTC(GetPTX, theirs, program->code = calloc(1, size + 1));
    NVRTC(DestroyProgram, &theirs);
    return error ? COMPILATION : OK;
}

int hiprtcCreateProgram(Program **out, const char *source, const char *name, int headers,
                        void *texts, void *names) {
    return *(*out = malloc(sizeof **out)) = (Program){strdup(source)}, OK;
}

int hiprtcCompileProgram(Program *program, int count, const char **options) {
    const char *kept[MOST_OPTIONS] = {"-arch=compute_75"}, *path = getenv("FORWARD_HIP_NVRTC");
    const char *failure = getenv("FORWARD_HIP_COMPILE_ERROR");
    int used = 1, words = 0, targets = 0;
    for (int i = 0; i < count && used < MOST_OPTIONS; i++) {
        targets += !strncmp(options[i], "--offload-arch=gfx", 18);
        if (sscanf(options[i], "-DTABLE_WORDS=%d", &words)) kept[used++] = options[i];
    }
    if (!targets)
        return INVALID_OPTION; /* the real one would load a runtime by name, to ask that */
    if (failure) return program->log = strdup(failure), COMPILATION;
    if (path) return compile_for_nvidia(program, path, used, kept);
    sprintf(program->code = malloc(128),
            ".entry batch_copy(param_0[%d])\n.entry few_copies(param_0[520])", 8 * words);
    return OK;
}

static size_t size_of(const char *text) { return text ? strlen(text) + 1 : 0; }

int hiprtcGetCodeSize(Program *program, size_t *size) { return *size = size_of(program->code), OK; }
int hiprtcGetCode(Program *program, char *out) { return strcpy(out, program->code), OK; }
int hiprtcGetProgramLogSize(Program *program, size_t *size) {
    return *size = size_of(program->log), OK;
}
int hiprtcGetProgramLog(Program *program, char *out) {
    return memcpy(out, program->log, size_of(program->log)), OK;
}
