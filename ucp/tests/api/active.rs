use crate::rig::*;
use ucp::Growing;

#[test]
fn headers_and_data_of_every_size_arrive_and_can_be_answered() {
    each_transport(|context| {
        let (alice, bob) = (context.worker().unwrap(), context.worker().unwrap());
        let to_bob = alice.connect(bob.address()).unwrap();
        for (header, len) in
            [0, 5, 200, 8192].into_iter().flat_map(|header| SIZES.map(|len| (header, len)))
        {
            let sending = to_bob.start_send_active(3, &payload(1, header), payload(2, len));
            let mut message = bob.next_active(3).wait_timeout(PATIENCE).unwrap();
            assert!(message.header() == payload(1, header) && message.data_len() == len);
            assert!(message.data().map_or(len > 8192, |data| data == payload(2, len)));
            let (_, data) = message.start_recv(Growing::up_to(len)).wait_timeout(PATIENCE).unwrap();
            assert!(data[..] == payload(2, len));
            message.sender().send_active(4, b"thanks", &[]).unwrap();
            assert_eq!(alice.next_active(4).wait_timeout(PATIENCE).unwrap().header(), b"thanks");
            sending.wait_timeout(PATIENCE).unwrap();
        }
    });
}

#[test]
fn each_id_has_its_queue_and_a_dropped_message_completes_its_send() {
    each_pair(|pair| {
        let sendings = [(1, b"a"), (2, b"b"), (1, b"c")]
            .map(|(id, header)| pair.to_bob.start_send_active(id, header, vec![0; 1 << 20]));
        for (id, header) in [(2, b"b"), (1, b"a"), (1, b"c")] {
            assert_eq!(pair.bob.next_active(id).wait_timeout(PATIENCE).unwrap().header(), header);
        }
        assert!(sendings.into_iter().all(|sending| pair.finish(sending).is_ok()));
    });
}
