<beans xmlns="http://www.springframework.org/schema/beans"
       xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
       xsi:schemaLocation="http://www.springframework.org/schema/beans http://www.springframework.org/schema/beans/spring-beans.xsd
                           http://activemq.apache.org/schema/core http://activemq.apache.org/schema/core/activemq-core.xsd">

  <!-- Fills the placeholders below from the environment. -->
  <bean class="org.springframework.context.support.PropertySourcesPlaceholderConfigurer"/>

  <broker xmlns="http://activemq.apache.org/schema/core" brokerName="test" dataDirectory="${activemq.data}" useJmx="false">
    <!-- A queue named small.* is full at 1 MB. -->
    <destinationPolicy>
      <policyMap>
        <policyEntries>
          <policyEntry queue="small.>" memoryLimit="1mb" producerFlowControl="true">
            <pendingQueuePolicy><vmQueueCursor/></pendingQueuePolicy>
          </policyEntry>
        </policyEntries>
      </policyMap>
    </destinationPolicy>

    <persistenceAdapter>
      <kahaDB directory="${activemq.data}/kahadb"/>
    </persistenceAdapter>

    <plugins>
      <simpleAuthenticationPlugin>
        <users>
          <authenticationUser username="bridge" password="bridge-secret" groups="users"/>
          <authenticationUser username="plain" password="bridge-secret" groups="plain"/>
        </users>
      </simpleAuthenticationPlugin>
      <!-- The login "plain" may use only the destinations named plain.*, and no temporary ones. -->
      <authorizationPlugin>
        <map>
          <authorizationMap>
            <authorizationEntries>
              <authorizationEntry queue=">" read="users" write="users" admin="users"/>
              <authorizationEntry topic=">" read="users" write="users" admin="users"/>
              <authorizationEntry queue="plain.>" read="plain" write="plain" admin="plain"/>
              <authorizationEntry topic="plain.>" read="plain" write="plain" admin="plain"/>
              <authorizationEntry topic="ActiveMQ.Advisory.>" read="plain" write="plain" admin="plain"/>
            </authorizationEntries>
            <tempDestinationAuthorizationEntry>
              <tempDestinationAuthorizationEntry read="users" write="users" admin="users"/>
            </tempDestinationAuthorizationEntry>
          </authorizationMap>
        </map>
      </authorizationPlugin>
    </plugins>

    <sslContext>
      <sslContext keyStore="file:${BROKER_CERTS}/server.p12" keyStoreType="PKCS12" keyStorePassword="keystore"/>
    </sslContext>

    <systemUsage>
      <systemUsage>
        <memoryUsage><memoryUsage percentOfJvmHeap="70"/></memoryUsage>
        <storeUsage><storeUsage limit="20 gb"/></storeUsage>
        <tempUsage><tempUsage limit="10 gb"/></tempUsage>
      </systemUsage>
    </systemUsage>

    <transportConnectors>
      <transportConnector name="openwire" uri="tcp://${BROKER_HOST}:${ACTIVEMQ_OPENWIRE_PORT:61616}?wireFormat.maxFrameSize=104857600"/>
      <transportConnector name="tls" uri="stomp+ssl://${BROKER_HOST}:${ACTIVEMQ_TLS_PORT:61612}?wireFormat.maxFrameSize=104857600"/>
      <transportConnector name="stomp" uri="stomp://${BROKER_HOST}:${ACTIVEMQ_PORT:61613}?wireFormat.maxFrameSize=104857600"/>
    </transportConnectors>
  </broker>
</beans>
