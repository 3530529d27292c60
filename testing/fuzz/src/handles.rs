//! Listeners' handles.

use arbitrary::Arbitrary;
use multirail_core::rdma::Handle;

use crate::edit::{Tampering, with_true_checksum};
use crate::flow::Flow;
use crate::world::{ID, World};
use crate::{Outcome, decode};

/// Enough steps for a handshake. A connect to an endpoint that nobody polls would wait for its
/// deadline.
const STEPS: usize = 200;

#[derive(Arbitrary, Debug)]
struct Input {
    seed: u8,
    tagged: bool,
    tampering: Tampering,
}

/// Connects with a garbled handle. That may succeed only with the listener's token, and must leave
/// the engines' other connection working.
pub fn handles(input: &[u8]) -> Outcome {
    let input: Input = decode(input);
    World::run(input.seed, input.tagged, |world| {
        connect(world, &input.tampering)
    })
}

fn connect(world: &World, tampering: &Tampering) -> Outcome {
    let (here, there) = (world.engine(2), world.engine(2));
    let mut listener = there.listen().unwrap();
    let genuine = listener.handle().to_bytes();
    let forged = tampering.apply(genuine);
    let Ok(handle) = Handle::from_bytes(&forged) else {
        assert_ne!(forged, genuine);
        return Outcome::Unread;
    };
    assert_eq!(forged, with_true_checksum(forged));
    assert_eq!(Handle::from_bytes(&handle.to_bytes()), Ok(handle));

    // The first message of a genuine connect has the token.
    let mut first = here.connect(&listener.handle()).unwrap();
    let accepted = world.until(|| listener.accept().unwrap());
    let token = world.take_sent()[0].bytes[ID].to_vec();
    let mut bystander = Flow::over((world.until(|| first.poll().unwrap()), accepted));
    world.take_sent();

    let mut connecting = here.connect(&handle);
    let (mut sender, mut receiver) = (None, None);
    for _ in 0..STEPS {
        world.step();
        bystander.step().expect("a bystander failed");
        receiver = receiver.or_else(|| listener.accept().ok()?);
        match connecting
            .as_mut()
            .map_or_else(|error| Err(*error), |it| it.poll())
        {
            Ok(None) => continue,
            Ok(made) => sender = made,
            // An error's text quotes what the handle said.
            Err(error) => assert!(!error.to_string().is_empty()),
        }
        break;
    }
    bystander.assert_works(world);
    receiver = receiver.or_else(|| listener.accept().ok()?);
    if receiver.is_some() {
        let sent = world.take_sent();
        assert!(sent.iter().any(|message| message.bytes[ID] == token));
    }
    let Some(ends) = sender.zip(receiver) else {
        assert_ne!(handle, listener.handle());
        return Outcome::Failed;
    };
    Flow::over(ends).assert_works(world);
    Outcome::Worked
}
