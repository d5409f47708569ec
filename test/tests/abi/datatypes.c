/* Contiguous, iov and generic datatypes, in every pairing. */
#include "fixture.h"
#include <pthread.h>

/* The generic type is every other byte. Like MPICH's, it cannot split one of its elements. */
enum { ELEMENT = 7 };
/* The call that sends packs all of the first, and progress packs the second. */
enum { LONG = 1048572, VERY_LONG = 2800007 };
struct cursor {
    char *buffer;
    size_t size;
};
static int started, finished, packed_pieces, unpacked;
static size_t longest_unpacked;
/* Ways to misbehave, from an offset on. */
static size_t packs_all_at_once_from = SIZE_MAX, packs_nothing_from = SIZE_MAX, refuses_from = SIZE_MAX;
/* Whether the receiver is driven from inside `pack`, and from inside `unpack`. */
static int pack_drives, unpack_drives;
/* Whether its elements seem to `unpack` to be other than the sender's, and whether it can split one. */
static int refuses_parts, splits_elements;
static void *long_receive;
static struct cursor *newest;
static pthread_t main_thread;
static ucp_datatype_t generic, destroy_on_finish;

static void *start_unpack(void *owner, void *buffer, size_t count)
{
    CHECK(owner == &generic);
    struct cursor *cursor = zeroed(sizeof *cursor);
    *cursor = (struct cursor){buffer, count};
    started++;
    return newest = cursor;
}

static void *start_pack(void *owner, const void *buffer, size_t count)
{
    return start_unpack(owner, (void *)buffer, count);
}

static size_t packed_size(void *state)
{
    return ((struct cursor *)state)->size;
}

static size_t pack(void *state, size_t offset, void *packed, size_t room)
{
    const struct cursor *cursor = state;
    const size_t rest = cursor->size - offset, most = room < 3000 ? room : 3000;
    size_t length = rest <= most ? rest : most - most % ELEMENT;
    if (offset >= packs_all_at_once_from)
        length = rest <= room ? rest : 0;
    if (offset >= packs_nothing_from)
        length = 0;
    if (pack_drives)
        progress();
    packed_pieces++;
    CHECK(pthread_equal(pthread_self(), main_thread));
    for (size_t i = 0; i < length; i++)
        ((char *)packed)[i] = cursor->buffer[2 * (offset + i)];
    return length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *packed, size_t length)
{
    const struct cursor *cursor = state;
    CHECK(pthread_equal(pthread_self(), main_thread));
    CHECK((splits_elements || offset % ELEMENT == 0) && offset + length <= cursor->size);
    unpacked++;
    longest_unpacked = length > longest_unpacked ? length : longest_unpacked;
    for (int turn = 0; turn < 100 * unpack_drives; turn++)
        progress();
    CHECK(!long_receive || !ucp_request_is_completed(long_receive));
    const int is_unwelcome = (refuses_parts && offset > 0) || (!splits_elements && length % ELEMENT);
    if (is_unwelcome && offset + length < cursor->size)
        return UCS_ERR_MESSAGE_TRUNCATED;
    for (size_t i = 0; i < length; i++)
        cursor->buffer[2 * (offset + i)] = ((const char *)packed)[i];
    return offset + length > refuses_from ? UCS_ERR_MESSAGE_TRUNCATED : UCS_OK;
}

static void finish(void *state)
{
    free(state);
    finished++;
    if (destroy_on_finish)
        ucp_dt_destroy(destroy_on_finish);
    destroy_on_finish = 0;
}

static ucp_datatype_t make_generic(void)
{
    const ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, finish};
    ucp_datatype_t type;
    OK(ucp_dt_create_generic(&ops, &generic, &type));
    return type;
}

enum kind { CONTIGUOUS, IOV, GENERIC, KINDS };
struct layout {
    char *memory;
    ucp_dt_iov_t iov[3];
    void *buffer;
    size_t count;
    ucp_datatype_t type;
};

static void lay_out(struct layout *layout, enum kind kind, size_t size)
{
    char *memory = zeroed(2 * size + 1);
    *layout = (struct layout){.memory = memory, .buffer = memory, .count = size, .type = BYTES};
    if (kind == GENERIC) {
        layout->type = generic;
    } else if (kind == IOV) {
        layout->iov[0] = (ucp_dt_iov_t){memory, size / 3};
        layout->iov[2] = (ucp_dt_iov_t){memory + size / 3 + 1, size - size / 3};
        layout->buffer = layout->iov;
        layout->count = 3;
        layout->type = ucp_dt_make_iov();
    } else if (size % 4 == 0) {
        layout->count = size / 4;
        layout->type = ucp_dt_make_contig(4);
    }
}

static size_t place(enum kind kind, size_t size, size_t index)
{
    return kind == GENERIC ? 2 * index : index + (kind == IOV && index >= size / 3);
}

static void transfer(enum kind from, enum kind to, size_t size, int arrives_first)
{
    struct layout out, in;
    lay_out(&out, from, size);
    lay_out(&in, to, size);
    for (size_t i = 0; i < size; i++)
        out.memory[place(from, size, i)] = (char)pattern_at(i, 1);
    ucp_datatype_attr_t attr = {.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE |
                                              UCP_DATATYPE_ATTR_FIELD_BUFFER |
                                              UCP_DATATYPE_ATTR_FIELD_COUNT,
                                .buffer = out.buffer,
                                .count = out.count};
    CHECK(ucp_dt_query(out.type, &attr) == UCS_OK && attr.packed_size == size);

    void *send = ucp_tag_send_nbx(ep, out.buffer, out.count, 1, TYPED(out.type));
    if (arrives_first)
        await_arrival(1);
    OK(await(ucp_tag_recv_nbx(receiver, in.buffer, in.count, 1, EXACT, TYPED(in.type))));
    OK(await(send));
    for (size_t i = 0; i < size; i++)
        CHECK((unsigned char)in.memory[place(to, size, i)] == pattern_at(i, 1));
    CHECK(started == finished);
    free(out.memory);
    free(in.memory);
}

/* Sends `size` generic bytes to a generic receive that is posted and has `room`, and returns its end. */
static ucs_status_t send_long(__typeof__(ucp_tag_send_nbx) *send_nbx, size_t size, size_t room)
{
    char *out = patterned(2 * size, 3), *in = zeroed(2 * room);
    long_receive = ucp_tag_recv_nbx(receiver, in, room, 3, EXACT, TYPED(generic));
    packed_pieces = unpacked = 0;
    void *send = send_nbx(ep, out, size, 3, TYPED(generic));
    CHECK(size == LONG ? started == finished + 1 || pack_drives : packed_pieces == 0);
    const ucs_status_t status = await(long_receive);
    long_receive = NULL;
    OK(await(send));
    for (size_t i = 0; i < room && i < size && refuses_from == SIZE_MAX; i++)
        CHECK((unsigned char)in[2 * i] == pattern_at(2 * i, 3));
    CHECK(started == finished);
    free(out);
    free(in);
    return status;
}

static void a_long_message_is_unpacked_while_it_is_packed(size_t size)
{
    for (pack_drives = 0; pack_drives < 2; pack_drives++) {
        OK(send_long(ucp_tag_send_sync_nbx, size, size));
        OK(send_long(ucp_tag_send_nbx, size, size));
        CHECK(unpacked > 1 || (size == LONG && !pack_drives));
        refuses_parts = 1;
        OK(send_long(ucp_tag_send_nbx, size, size));
        refuses_parts = 0;
        for (size_t room = 0; room < size; room += size / 2 / ELEMENT * ELEMENT)
            CHECK(send_long(ucp_tag_send_nbx, size, room) == UCS_ERR_MESSAGE_TRUNCATED);
        for (size_t from = 0; from < size; from += size / 2) {
            packs_all_at_once_from = from;
            OK(send_long(ucp_tag_send_nbx, size, size));
            packs_all_at_once_from = SIZE_MAX, refuses_from = from;
            CHECK(send_long(ucp_tag_send_nbx, size, size) == UCS_ERR_MESSAGE_TRUNCATED);
            refuses_from = SIZE_MAX;
        }
    }
    for (pack_drives = 0, unpack_drives = 1; pack_drives < 2; pack_drives++)
        OK(send_long(ucp_tag_send_nbx, size, size));
    pack_drives = unpack_drives = 0;
}

static void a_very_long_message_is_unpacked_in_parts_whatever_its_senders_type(void)
{
    for (splits_elements = 0; splits_elements < 2; splits_elements++)
        for (enum kind from = 0; from < KINDS; from++) {
            longest_unpacked = 0;
            transfer(from, GENERIC, VERY_LONG, splits_elements);
            CHECK((longest_unpacked <= 512 << 10) == (splits_elements || from == GENERIC));
            transfer(GENERIC, from, VERY_LONG, splits_elements);
        }
    splits_elements = 0;
}

static void a_datatype_that_gives_up_midway_fails_both_ends(size_t size)
{
    char *out = zeroed(2 * size), *in = zeroed(2 * size);
    void *receive = ucp_tag_recv_nbx(receiver, in, size, 4, EXACT, TYPED(generic));
    if (size == LONG) {
        packs_nothing_from = 0;
        CHECK(await(ucp_tag_send_nbx(ep, out, size, 4, TYPED(generic))) == UCS_ERR_INVALID_PARAM);
        round_trip();
    }
    packs_nothing_from = size / 2, pack_drives = refuses_parts = 1;
    CHECK(await(ucp_tag_send_nbx(ep, out, size, 4, TYPED(generic))) == UCS_ERR_INVALID_PARAM);
    CHECK(await(receive) != UCS_OK);
    packs_nothing_from = SIZE_MAX, pack_drives = refuses_parts = 0;
    CHECK(await(ucp_tag_send_nbx(ep, out, size, 4, TYPED(generic))) != UCS_OK && started == finished);
    await(ucp_ep_close_nbx(ep, FLAGGED(UCP_EP_CLOSE_FLAG_FORCE)));
    ep = connect_workers(sender, receiver);
    /* Its buffer serves the next receive, and must hold nothing of that message. */
    OK(send_long(ucp_tag_send_nbx, LONG, 2 * VERY_LONG));
    free(out);
    free(in);
}

static void a_very_long_send_that_nobody_receives_finishes_with_its_endpoint(void)
{
    ucp_ep_h doomed = connect_workers(sender, receiver);
    void *send = ucp_tag_send_nbx(doomed, NULL, VERY_LONG, 5, TYPED(generic));
    await_arrival(5);
    OK(await(ucp_ep_close_nbx(doomed, FLAGGED(UCP_EP_CLOSE_FLAG_FORCE))));
    CHECK(ucp_request_check_status(send) == UCS_ERR_CANCELED && started == finished);
    ucp_request_free(send);
}

static void a_generic_receive_finishes_once_however_it_ends(void)
{
    char out[100] = "", in[2 * ELEMENT];
    const int before = started;
    void *receive = ucp_tag_recv_nbx(receiver, in, ELEMENT, 2, EXACT, TYPED(generic));
    CHECK(started == before + 1 && finished == before);
    ucp_request_cancel(receiver, receive);
    CHECK(await(receive) == UCS_ERR_CANCELED && finished == started);

    destroy_on_finish = make_generic();
    receive = ucp_tag_recv_nbx(receiver, in, ELEMENT, 2, EXACT, TYPED(destroy_on_finish));
    OK(await(ucp_tag_send_nbx(ep, out, sizeof out, 2, &plain)));
    CHECK(await(receive) == UCS_ERR_MESSAGE_TRUNCATED && finished == started);
}

static void a_stream_receive_that_fails_unpacks_what_it_has_taken(void)
{
    char in[4 * ELEMENT] = "";
    size_t length;
    struct outcome seen = {0};
    ucp_ep_h own = connect_workers(receiver, receiver);
    ucp_request_param_t all = *CALLING(recv_stream, record_length, &seen, UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_FLAGS);
    all.datatype = generic, all.flags = UCP_STREAM_RECV_FLAG_WAITALL;
    void *receive = ucp_stream_recv_nbx(own, in, 2 * ELEMENT, &length, &all);
    OK(await(ucp_stream_send_nbx(own, "abcdefg", ELEMENT, &plain)));
    OK(await(ucp_tag_send_nbx(own, NULL, 0, 3, &plain)));
    OK(await(ucp_tag_recv_nbx(receiver, NULL, 0, 3, EXACT, &plain)));
    OK(await(ucp_ep_close_nbx(own, &plain)));
    CHECK(await(receive) == UCS_ERR_CANCELED && seen.info.length == ELEMENT && in[2 * (ELEMENT - 1)] == 'g');
}

/* Short receives that are posted ahead end by the shortest paths, alone or in a run. */
static void receives_in_a_window_are_unpacked_whoever_hears_of_them(int window, ucs_status_t expected)
{
    enum { CALLED_BACK, POLLED, LENT, FREED, WAYS, MOST = 40 };
    char in[MOST][2 * ELEMENT] = {{0}}, storage[MOST][256];
    struct outcome seen[MOST] = {{0}};
    void *receives[MOST];
    refuses_from = expected == UCS_OK ? SIZE_MAX : 0;
    for (int first = 0; first < MOST; first += window) {
        for (int i = first; i < first + window; i++) {
            ucp_request_param_t param = i % WAYS == CALLED_BACK ? *CALLING(recv, record_tag, &seen[i], 0) : plain;
            param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | (i % WAYS == LENT ? UCP_OP_ATTR_FIELD_REQUEST : 0);
            param.datatype = generic, param.request = storage[i] + sizeof storage[i];
            CHECK(UCS_PTR_IS_PTR(receives[i] = ucp_tag_recv_nbx(receiver, in[i], ELEMENT, i, EXACT, &param)));
            if (i % WAYS == FREED)
                ucp_request_free(receives[i]);
        }
        for (int i = first; i < first + window; i++)
            await_alone(sender, ucp_tag_send_nbx(ep, "abcdefg", ELEMENT, i, &plain));
        PROGRESS_UNTIL(finished == started);
    }
    for (int i = 0; i < MOST; i++) {
        CHECK(in[i][0] == 'a' && in[i][2 * ELEMENT - 2] == 'g' && seen[i].calls == (i % WAYS == CALLED_BACK));
        CHECK(i % WAYS == FREED || ucp_request_check_status(receives[i]) == expected);
        if (i % WAYS <= POLLED)
            ucp_request_free(receives[i]);
    }
    refuses_from = SIZE_MAX;
}

/* Open MPI frees its convertors before it destroys its worker. */
static void what_outlives_its_worker_is_not_finished(void)
{
    char in[2 * ELEMENT];
    const int before = finished;
    ucp_worker_h spare = make_worker(context, UCS_THREAD_MODE_SINGLE);
    CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(spare, in, ELEMENT, 2, EXACT, TYPED(generic))));
    free(newest);
    newest = NULL;
    ucp_ep_h to_receiver = connect_workers(spare, receiver);
    CHECK(UCS_PTR_IS_PTR(ucp_tag_send_nbx(to_receiver, NULL, VERY_LONG, 6, TYPED(generic))));
    free(newest);
    ucp_worker_destroy(spare);
    CHECK(finished == before);
}

int main(void)
{
    main_thread = pthread_self();
    set_up(UCS_THREAD_MODE_SINGLE);
    generic = make_generic();
    for (size_t i = 0; i < COUNT(sizes); i++)
        for (int pair = 0; pair < 2 * KINDS * KINDS; pair++)
            transfer(pair % KINDS, pair / KINDS % KINDS, sizes[i] % 300007, pair >= KINDS * KINDS);
    a_long_message_is_unpacked_while_it_is_packed(LONG);
    a_long_message_is_unpacked_while_it_is_packed(VERY_LONG);
    a_very_long_message_is_unpacked_in_parts_whatever_its_senders_type();
    a_generic_receive_finishes_once_however_it_ends();
    a_stream_receive_that_fails_unpacks_what_it_has_taken();
    for (unpack_drives = 1; unpack_drives >= 0; unpack_drives--)
        for (int window = 1; window <= 40; window *= 40) {
            receives_in_a_window_are_unpacked_whoever_hears_of_them(window, UCS_OK);
            receives_in_a_window_are_unpacked_whoever_hears_of_them(window, UCS_ERR_MESSAGE_TRUNCATED);
        }
    unpack_drives = 0;
    a_datatype_that_gives_up_midway_fails_both_ends(LONG);
    a_datatype_that_gives_up_midway_fails_both_ends(VERY_LONG);
    a_very_long_send_that_nobody_receives_finishes_with_its_endpoint();
    what_outlives_its_worker_is_not_finished();
    ucp_dt_destroy(generic);
    return tear_down();
}
