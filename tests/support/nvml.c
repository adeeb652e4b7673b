/* See nvml.py, which builds this and writes the file `state` beside the library. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BLOCKED = -1, CRASH = -2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, RECOVERY_ACTION = 230 };
typedef long long number;
typedef struct { unsigned pid; number memory; unsigned instances[2]; } Process;
typedef struct { number count; Process each[512]; } List;
typedef struct {
    number bus, error, figures_error, used, total, temperature, busy, uncorrected;
    number advice, advice_error;
    List lists[3];
} Card;
typedef struct { char legacy[16]; unsigned domain, bus, device, ids[2]; char text[32]; } Pci;
typedef struct { unsigned id, scope; number times[2]; unsigned type, code; number value; } Field;

static Card cards[16];
static number count;

static int result(number code) {
    while (code == BLOCKED) pause();
    if (code == CRASH) _exit(134);
    return code;
}

static number next(FILE *file) {
    number value;
    return fscanf(file, "%lld", &value) == 1 ? value : 0;
}

int nvmlInitWithFlags(unsigned flags) {
    Dl_info self;
    char path[4096];
    dladdr(cards, &self);
    strcpy(path, self.dli_fname);
    strcpy(strrchr(path, '/'), "/state");
    FILE *file = fopen(path, "r");
    number init = next(file);
    count = next(file);
    for (Card *card = cards; card < cards + count; card++) {
        for (number *figure = &card->bus; figure <= &card->advice_error; figure++)
            *figure = next(file);
        for (List *list = card->lists; list < card->lists + 3; list++) {
            list->count = next(file);
            for (int i = 0; i < list->count; i++) {
                list->each[i].pid = next(file);
                list->each[i].memory = next(file);
            }
        }
    }
    fclose(file);
    return result(init);
}

int nvmlDeviceGetCount_v2(unsigned *out) { *out = count; return 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **out) {
    *out = cards + index;
    return result(cards[index].error);
}

int nvmlDeviceGetPciInfo_v3(Card *card, Pci *out) {
    out->bus = card->bus;
    sprintf(out->text, "00000000:%02X:00.0", out->bus);
    return 0;
}

int nvmlDeviceGetName(Card *card, char *out, unsigned size) { strncpy(out, NAME, size); return 0; }

int nvmlDeviceGetMemoryInfo(Card *card, number *out) {
    out[0] = card->total, out[1] = card->total - card->used, out[2] = card->used;
    return result(card->figures_error);
}

int nvmlDeviceGetTemperature(Card *card, unsigned sensor, unsigned *out) {
    *out = card->temperature;
    return result(card->figures_error);
}

int nvmlDeviceGetUtilizationRates(Card *card, unsigned *out) {
    out[0] = card->busy;
    return result(card->figures_error);
}

int nvmlDeviceGetTotalEccErrors(Card *card, unsigned uncorrected, unsigned for_life, number *out) {
    *out = uncorrected && !for_life ? card->uncorrected : 7; /* the other counts are no fault */
    return result(card->figures_error);
}

int nvmlDeviceGetFieldValues(Card *card, int fields, Field *out) {
    for (Field *field = out; field < out + fields; field++) {
        field->code = field->id == RECOVERY_ACTION ? card->advice_error : NOT_SUPPORTED;
        field->type = 1, field->value = card->advice;
    }
    return result(card->figures_error);
}

static int running(Card *card, int kind, unsigned *size, Process *out) {
    List *list = card->lists + kind;
    unsigned room = *size;
    if (card->figures_error) return result(card->figures_error);
    *size = list->count;
    if (room < list->count) return INSUFFICIENT_SIZE;
    for (int i = 0; i < list->count; i++) out[i] = list->each[i];
    return 0;
}

#define LIST(name, kind) \
    int name(Card *card, unsigned *size, Process *out) { return running(card, kind, size, out); }
LIST(nvmlDeviceGetComputeRunningProcesses_v3, 0)
LIST(nvmlDeviceGetComputeRunningProcesses_v2, 0)
LIST(nvmlDeviceGetGraphicsRunningProcesses_v3, 1)
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v3, 2)
