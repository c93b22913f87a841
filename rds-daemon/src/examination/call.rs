//! The first stage of a trial: calling until the host answers, one way or another.

use std::net::IpAddr;

use rds_ib::{
    ChannelId, CloseReason, Endpoint, Hca, KeyFault, ServiceId, Time, rds_open_rc_channel,
};
use rds_proto::cluster::ClusterId;
use rds_proto::codec::Field;
use rds_proto::limits::transport::CM_PATIENCE;
use rds_proto::local::Obstacle;
use rds_proto::session::{SERVICE_ID, TrialRequest};

use super::{obstacle_to_calling, obstacle_to_opening};

/// One may be a daemon that was just stopping.
const HANG_UPS_TO_BELIEVE: u32 = 3;

#[derive(Debug, Default)]
pub(super) struct Call {
    pub channel: Option<ChannelId>,
    pub key_hint: Option<KeyFault>,
    dialled_at: Time,
    hang_ups: u32,
}

impl Call {
    pub fn step(
        &mut self,
        now: Time,
        hca: &mut impl Hca,
        peer: IpAddr,
        cluster: ClusterId,
    ) -> Result<(), Obstacle> {
        if let Some(channel) = self.channel {
            self.key_hint = hca.key_hint(channel);
            return Ok(());
        }
        let endpoint = Endpoint {
            service: ServiceId(SERVICE_ID),
            private_data: TrialRequest::new(cluster).to_bytes(),
        };
        let channel = (hca.resolve_path(now, peer))
            .and_then(|path| rds_open_rc_channel(hca, now, &endpoint, &path))
            .map_err(|error| obstacle_to_opening(&error))?;
        (self.channel, self.dialled_at) = (Some(channel), now);
        Ok(())
    }

    /// With no obstacle, the next step calls again.
    pub fn on_closed(&mut self, now: Time, reason: CloseReason) -> Option<Obstacle> {
        self.channel = None;
        // No adapter gives up on silence so soon.
        self.hang_ups += u32::from(now - self.dialled_at < CM_PATIENCE / 2);
        let hangs_up = self.hang_ups >= HANG_UPS_TO_BELIEVE;
        obstacle_to_calling(reason).or(hangs_up.then_some(Obstacle::HangsUp))
    }

    pub fn give_up(&self) -> Obstacle {
        let hinted = self.key_hint.map(CloseReason::Key);
        (hinted.and_then(obstacle_to_calling)).unwrap_or(Obstacle::Silence)
    }
}
