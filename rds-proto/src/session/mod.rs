//! What two daemons say to each other over a session's two channels.

mod frame;
mod handshake;
mod trial;

pub use frame::{
    ControlFrame, DELIVERY_OVERHEAD, DataFrame, Hello, MAX_RUN_BYTES, RunHeader, RunKind,
    SocketWatch, credit_cost, run_span,
};
pub use handshake::{
    Rejection, Role, SERVICE_ID, ServiceInquiry, ServiceReply, SessionRequest, VERSION,
};
pub use trial::{TrialAnswer, TrialQuestion, TrialRequest};
