import java.nio.file.Files;
import java.nio.file.Path;
import javax.jms.*;
import org.apache.activemq.artemis.jms.client.ActiveMQConnectionFactory;

/** Sends with Artemis's own JMS client. Arguments: URL, user, password, then a queue, "text" or "bytes" and a file for each message. */
public class CoreSend {
    public static void main(String[] arguments) throws Exception {
        try (var factory = new ActiveMQConnectionFactory(arguments[0]);
                Connection connection = factory.createConnection(arguments[1], arguments[2])) {
            Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
            for (int at = 3; at < arguments.length; at += 3) {
                Path file = Path.of(arguments[at + 2]);
                Message message;
                if (arguments[at + 1].equals("text")) {
                    message = session.createTextMessage(Files.readString(file));
                } else {
                    BytesMessage bytes = session.createBytesMessage();
                    bytes.writeBytes(Files.readAllBytes(file));
                    message = bytes;
                }
                message.setJMSReplyTo(session.createQueue("answers"));
                message.setStringProperty("_AMQ_DUPL_ID", "message " + at);
                session.createProducer(session.createQueue(arguments[at])).send(message);
            }
        }
    }
}
