import java.nio.file.Path;
import java.util.Set;
import org.apache.activemq.artemis.api.core.QueueConfiguration;
import org.apache.activemq.artemis.api.core.RoutingType;
import org.apache.activemq.artemis.api.core.SimpleString;
import org.apache.activemq.artemis.core.config.impl.ConfigurationImpl;
import org.apache.activemq.artemis.core.security.CheckType;
import org.apache.activemq.artemis.core.security.Role;
import org.apache.activemq.artemis.core.server.JournalType;
import org.apache.activemq.artemis.core.server.embedded.EmbeddedActiveMQ;
import org.apache.activemq.artemis.core.settings.impl.AddressSettings;
import org.apache.activemq.artemis.spi.core.security.ActiveMQSecurityManager;

/** Runs Artemis in the working folder, with one login that may do everything. Arguments: address, user, password. */
public class Embedded {
    public static void main(String[] arguments) throws Exception {
        var config = new ConfigurationImpl();
        config.setBrokerInstance(Path.of("").toAbsolutePath().toFile());
        config.setJournalType(JournalType.NIO).setMaxDiskUsage(-1).addAcceptorConfiguration("all", arguments[0]);
        // As `artemis create` has them.
        config.addQueueConfiguration(QueueConfiguration.of("DLQ").setRoutingType(RoutingType.ANYCAST));
        config.addAddressSetting("#", new AddressSettings()
                .setDeadLetterAddress(SimpleString.of("DLQ")).setAutoDeleteQueues(false).setAutoDeleteAddresses(false));
        var logins = new ActiveMQSecurityManager() {
            public boolean validateUser(String user, String password) {
                return arguments[1].equals(user) && arguments[2].equals(password);
            }

            public boolean validateUserAndRole(String user, String password, Set<Role> roles, CheckType type) {
                return validateUser(user, password);
            }
        };
        new EmbeddedActiveMQ().setConfiguration(config).setSecurityManager(logins).start();
        Thread.currentThread().join();
    }
}
