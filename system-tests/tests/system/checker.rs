//! The other tests rely on a sink to notice what is wrong with a stream. It does.

use std::panic::{AssertUnwindSafe, catch_unwind};

use system_tests::{Family, Network, Sink, Sizes};

#[test]
#[ignore = "needs root"]
fn sink_accepts_only_the_datagrams_that_are_due() {
    let sizes = Sizes::UpTo(1000);
    let mut network = Network::new(Family::V4);
    let [node] = network.start_nodes();
    let accepts = |tamper: fn(&mut Vec<Vec<u8>>)| {
        let mut datagrams = vec![Vec::new(); 4];
        for (sequence, datagram) in (0..3).zip(&mut datagrams) {
            sizes.write(sequence, datagram);
        }
        tamper(&mut datagrams);
        let (socket, sink) = (node.bind(), Sink::stopped(node.bind(), sizes, 1));
        for datagram in datagrams {
            socket.send_to(&datagram, sink.addr).unwrap();
        }
        socket.flush().unwrap();
        catch_unwind(AssertUnwindSafe(|| sink.finish())).is_ok()
    };
    println!("the panics that follow are expected");
    assert!(accepts(|_| {}));
    assert!(!accepts(|all| drop(all.remove(1))), "lost");
    assert!(!accepts(|all| all.insert(1, all[1].clone())), "repeated");
    assert!(!accepts(|all| all.swap(1, 2)), "reordered");
    assert!(!accepts(|all| _ = all[1].pop()), "cut short");
    assert!(!accepts(|all| *all[1].last_mut().unwrap() ^= 1), "damaged");
}
