/* The buffers, and the checks that are made outside the timed part. */
#include "bench.h"

#include <stdlib.h>

enum { PAGE = 4096, LINE = 64 };

static size_t round_up(size_t value, size_t step)
{
    return (value + step - 1) / step * step;
}

/* Maps `memory`, or lets the library allocate if it is null, and publishes the key. */
static char *expose(char *memory, size_t length)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = memory,
        .length = length,
        .flags = memory ? 0 : UCP_MEM_MAP_ALLOCATE,
    };
    ucp_mem_attr_t attributes = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h region;
    void *key;
    size_t key_length;
    require(ucp_mem_map(self.context, &params, &region), "ucp_mem_map");
    require(ucp_mem_query(region, &attributes), "ucp_mem_query");
    require(ucp_rkey_pack(self.context, region, &key, &key_length), "ucp_rkey_pack");
    if (key_length > MAX_KEY)
        fail("a key of %zu bytes is too long", key_length);
    memcpy(board->cards[self.rank].key, key, key_length);
    ucp_rkey_buffer_release(key);
    return attributes.address;
}

void allocate_boxes(bool remote_access)
{
    self.stride = round_up(options.size, LINE);
    size_t box = round_up(self.stride * options.window + options.misalignment, PAGE);
    char *memory = NULL;
    if (!remote_access || options.own_memory) {
        memory = aligned_alloc(PAGE, 2 * box);
        if (!memory)
            fail("cannot allocate %zu bytes", 2 * box);
    }
    self.outbox = remote_access ? expose(memory, 2 * box) : memory;
    self.inbox = self.outbox + box + options.misalignment;
    memset(self.outbox + box, 0, box);
    for (size_t slot = 0; slot < options.window; slot++) {
        for (size_t at = 0; at < self.stride; at += 8) {
            uint64_t word = (at + 1) * 0x9e3779b97f4a7c15;
            memcpy(outgoing(slot) + at, &word, 8);
        }
        stamp(outgoing(slot), slot + 1);
    }
}

static size_t body_start(void)
{
    return options.size >= 8 ? 8 : 1;
}

static size_t body_length(void)
{
    return options.size - body_start() - (options.size >= 16 ? 8 : 0);
}

bool body_is_intact(const char *message)
{
    return memcmp(message + body_start(), self.outbox + body_start(), body_length()) == 0;
}

/* So that an earlier batch's bytes cannot pass for this one's. */
void spoil_inbox(void)
{
    for (size_t slot = 0; slot < options.window; slot++)
        memset(incoming(slot) + body_start(), 0xa5, body_length());
}

void check_inbox(void)
{
    for (size_t slot = 0; slot < options.window; slot++)
        if (!body_is_intact(incoming(slot)))
            fail("the payload in slot %zu is damaged", slot);
}
