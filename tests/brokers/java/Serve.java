import org.apache.activemq.broker.BrokerFactory;

/** Runs the broker that a configuration URI describes, as the distribution's `activemq console` does. */
public class Serve {
    public static void main(String[] args) throws Exception {
        BrokerFactory.createBroker(args[0], true).waitUntilStopped();
    }
}
