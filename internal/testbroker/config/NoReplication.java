/** Replaces RocketMQ 5's replication service, which would listen on every interface. */
public class NoReplication extends org.apache.rocketmq.store.ha.DefaultHAService {
    @Override
    public void start() {}

    @Override
    public void shutdown() {}
}
