/* Writing a handle's text, and recognising one. The format is released: see docs/formats.md.
 * Python reads the first handle from each exporter, and says what is wrong with a damaged one. */
#include "native.h"

#define PREFIX "xipc:1:"
#define PREFIX_CHARS (sizeof PREFIX - 1)
#define HEAD_BYTES 26
#define MOST_FOLDER_BYTES 300

static const char ALPHABET[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";

static uint32_t crc32_of(const uint8_t *bytes, size_t size) {
    static uint32_t steps[16];
    if (!steps[1])
        for (uint32_t i = 0; i < 16; i++) {
            steps[i] = i;
            for (int bit = 0; bit < 4; bit++)
                steps[i] = steps[i] >> 1 ^ (steps[i] & 1 ? 0xedb88320 : 0);
        }
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= bytes[i];
        for (int half = 0; half < 2; half++) crc = crc >> 4 ^ steps[crc & 15];
    }
    return ~crc;
}

/* `fields` is what comes before the secret and what comes after it. Returns the text's length. */
static Py_ssize_t write_text(PyObject *fields, const char *secret, char text[MOST_HANDLE_CHARS]) {
    uint8_t raw[HEAD_BYTES + SECRET_BYTES + MOST_FOLDER_BYTES + 4 + 2] = {0};
    const char *head, *folder;
    Py_ssize_t head_size, folder_size, length = PREFIX_CHARS;
    if (!PyArg_ParseTuple(fields, "y#y#", &head, &head_size, &folder, &folder_size)) return -1;
    if (head_size != HEAD_BYTES || folder_size > MOST_FOLDER_BYTES)
        return PyErr_SetString(PyExc_ValueError, "not a handle's fields"), -1;
    const size_t size = HEAD_BYTES + SECRET_BYTES + (size_t)folder_size;
    memcpy(raw, head, HEAD_BYTES);
    memcpy(raw + HEAD_BYTES, secret, SECRET_BYTES);
    memcpy(raw + HEAD_BYTES + SECRET_BYTES, folder, (size_t)folder_size);
    const uint32_t checksum = crc32_of(raw, size);
    memcpy(raw + size, &checksum, sizeof checksum);
    memcpy(text, PREFIX, PREFIX_CHARS);
    for (size_t bit = 0; bit < 8 * (size + sizeof checksum); bit += 6)
        text[length++] = ALPHABET[(raw[bit / 8] << 8 | raw[bit / 8 + 1]) >> (10 - bit % 8) & 63];
    return length;
}

PyObject *handle_of(PyObject *fields, PyObject *secret) {
    char text[MOST_HANDLE_CHARS];
    if (PyBytes_Size(secret) != SECRET_BYTES) return PyErr_Format(PyExc_ValueError, "not a secret");
    const Py_ssize_t length = write_text(fields, PyBytes_AsString(secret), text);
    return length < 0 ? NULL : PyObject_CallFunction(linked.handle, "s#", text, length);
}

/* Reads the secret from a handle's text, and checks the text by writing it anew from that
 * secret. */
PyObject *secret_in(PyObject *fields, const char *text, Py_ssize_t length) {
    uint8_t raw[SECRET_BYTES + 3] = {0}; /* from byte 24, where a character starts */
    char again[MOST_HANDLE_CHARS];
    const size_t first = PREFIX_CHARS + 32, count = 24;
    if ((size_t)length < first + count) Py_RETURN_NONE;
    for (size_t i = 0; i < count; i++) {
        const char *found = memchr(ALPHABET, text[first + i], 64);
        const unsigned bits = (found ? (unsigned)(found - ALPHABET) : 0) << (10 - 6 * i % 8);
        raw[6 * i / 8] |= (uint8_t)(bits >> 8), raw[6 * i / 8 + 1] |= (uint8_t)bits;
    }
    const char *secret = (const char *)raw + HEAD_BYTES - 24;
    const Py_ssize_t written = write_text(fields, secret, again);
    if (written < 0) return NULL;
    if (written != length || memcmp(again, text, (size_t)length)) Py_RETURN_NONE;
    return PyBytes_FromStringAndSize(secret, SECRET_BYTES);
}

static PyObject *py_handle_of(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    return expect_arguments(count, 2) ? handle_of(args[0], args[1]) : NULL;
}

PyMethodDef handle_functions[] = {{"handle_of", FAST(py_handle_of), NULL}, {NULL, NULL, 0, NULL}};
