//! Things to do to a network. Packets are dropped where they arrive: a drop on the way out would
//! return an error to the sender's stack, which no real network does.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::topology::{MTU, Star};
use super::{Host, Testbed};

impl Testbed {
    /// Drops `percent` of the packets that reach `host`, at random.
    pub fn lose(&mut self, host: Host, percent: u32) -> Result<()> {
        let rules = format!(
            "counter name arrived
             meta length > {MTU} counter name batched
             numgen random mod 100 < {percent} counter name dropped drop"
        );
        self.filter_arrivals(host, &rules)
    }

    /// The share of packets that [`Self::lose`] dropped. Fails if it ever saw a batch as one.
    pub fn measured_loss(&mut self, host: Host) -> Result<f64> {
        let mut packets = |counter| {
            let json = self.shell(host, &format!("nft -j list counter ip faults {counter}"))?;
            let listing: serde_json::Value = serde_json::from_str(&json)?;
            let count = listing["nftables"][1]["counter"]["packets"].as_f64();
            count.with_context(|| format!("no count in {json}"))
        };
        let batched = packets("batched")?;
        ensure!(
            batched == 0.0,
            "{batched} packets were longer than the MTU: an offload is still on"
        );
        Ok(packets("dropped")? / packets("arrived")?)
    }

    /// Makes the router drop all that goes to or comes from `host`, with no word to anyone.
    pub fn cut_off(&mut self, star: &Star, host: Host) -> Result<()> {
        let addr = host.addr;
        let rules = format!("ip daddr {addr} drop; ip saddr {addr} drop");
        self.filter_arrivals(star.router, &rules)
    }

    /// Limits what `host` sends on `device`, behind a drop-tail queue of that depth.
    pub fn limit_rate(
        &mut self,
        host: Host,
        device: &str,
        mbit_per_s: u32,
        queue: Duration,
    ) -> Result<()> {
        let queue_ms = queue.as_millis();
        let tbf = format!("tbf rate {mbit_per_s}mbit burst 16kb latency {queue_ms}ms");
        let script = format!("tc qdisc add dev {device} root {tbf}");
        self.shell(host, &script)?;
        Ok(())
    }

    fn filter_arrivals(&mut self, host: Host, rules: &str) -> Result<()> {
        // The priority comes before reassembly, so that fragments count as the packets they are.
        let script = format!(
            "nft 'table ip faults {{
                 counter arrived {{}}; counter batched {{}}; counter dropped {{}}
                 chain arrivals {{
                     type filter hook prerouting priority -450
                     {rules}
                 }}
             }}'"
        );
        self.shell(host, &script)?;
        Ok(())
    }
}
